// The log behind record_launches.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

#include "module.hpp"
#include "raggedmm/raggedmm.h"

namespace raggedmm::binding {
namespace {

using Launches = std::vector<std::pair<const char*, int32_t>>;

// Recordings may overlap, and so share one log. Launches come without the GIL.
struct Log {
  std::mutex mutex;
  Launches launches;
  int recordings = 0;
};
constinit Log launch_log;

void append(const char* kernel, int32_t blocks) {
  const std::scoped_lock lock(launch_log.mutex);
  launch_log.launches.emplace_back(kernel, blocks);
}

// Returns where in the log it starts.
size_t start_recording() {
  const std::scoped_lock lock(launch_log.mutex);
  if (launch_log.recordings++ == 0) raggedmm_set_launch_observer(&append);
  return launch_log.launches.size();
}

Launches stop_recording(ptrdiff_t start) {
  const std::scoped_lock lock(launch_log.mutex);
  Launches own(launch_log.launches.begin() + start, launch_log.launches.end());
  if (--launch_log.recordings == 0) {
    raggedmm_set_launch_observer(nullptr);
    launch_log.launches = Launches();
  }
  return own;
}

}  // namespace

void define_launches(nanobind::module_& module) {
  module.def("start_recording", &start_recording);
  module.def("stop_recording", &stop_recording);
}

}  // namespace raggedmm::binding
