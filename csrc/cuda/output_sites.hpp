#pragma once

#include <optional>

#include "common/geometry.hpp"
#include "cuda/sites.hpp"

namespace spcli::cuda {

// Every site that some tap joins to an input site; only those inside `shape`, if there is one.
Sites output_sites(Device& device, const Sites& input, const Geometry& geometry,
                   const std::optional<Extent>& shape);

}  // namespace spcli::cuda
