#pragma once

#include <optional>

#include "common/geometry.hpp"
#include "cpu/sites.hpp"

namespace spcli::cpu {

// Every site that some kernel offset joins to an input site; only those inside `shape`, if there is
// one. It throws SiteLimitError once it has found more than `limit`, and allocates no room for
// them.
Sites output_sites(Device& device, const Sites& input, const Geometry& geometry,
                   const std::optional<Extent>& shape, int64_t limit);

}  // namespace spcli::cpu
