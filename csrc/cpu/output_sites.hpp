#pragma once

#include <optional>

#include "common/geometry.hpp"
#include "cpu/sites.hpp"

namespace spcli::cpu {

// Every site that some tap joins to an input site; only those inside `shape`, if there is one.
Sites output_sites(Device& device, const Sites& input, const Geometry& geometry,
                   const std::optional<Extent>& shape);

}  // namespace spcli::cpu
