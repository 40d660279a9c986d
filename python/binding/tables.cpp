// The library's tables and rules, for Python to read rather than restate.
#include <span>

#include "core/format.hpp"
#include "core/tensor_map.hpp"
#include "kernels/gemm/variants.hpp"
#include "module.hpp"
#include "pytorch.hpp"

namespace nb = nanobind;

namespace raggedmm::binding {
namespace {

nb::list formats() {
  nb::list rows;
  for (const FormatRow& row : std::span(kFormats).subspan(1)) {
    nb::list weights;
    for (int other = 1; other < kFormatCount; ++other) {
      if (row.weights.has(static_cast<Format>(other))) weights.append(kFormats.at(other).name);
    }
    rows.append(nb::make_tuple(row.name, row.bits, row.block_rows, row.block_columns,
                               dtype_of(static_cast<int32_t>(row.scale_dtype)), row.has_global_scale,
                               nb::tuple(weights), row.is_integer));
  }
  return rows;
}

// Each is the name of the rows' format, or None, and that of the weights'.
nb::list formats_served_by(const Abilities& abilities) {
  nb::list served;
  for (int rows = 0; rows < kFormatCount; ++rows) {
    for (int weights = 1; weights < kFormatCount; ++weights) {
      const auto left = static_cast<Format>(rows);
      const auto right = static_cast<Format>(weights);
      const bool is_expanded = has_byte_scales(left) && abilities.backend != Backend::kSm100;
      const bool is_left_to_portable = abilities.backend == Backend::kSm100 &&
                                       abilities.layouts.has(GemmLayout::kNt) && has_fp32_scales(right);
      if ((rows == 0 || can_multiply(left, right)) && !is_left_to_portable &&
          abilities.methods.has(method_of(is_expanded ? Format::kNone : left, right))) {
        served.append(nb::make_tuple(rows == 0 ? nb::none() : nb::cast(name_of(left)), name_of(right)));
      }
    }
  }
  return served;
}

// The fields of _bridge.library.Abilities.
nb::list variants() {
  nb::list rows;
  for (const auto& [name, geometry, portable, streaming, own] :
       std::span(kVariants).first(raggedmm_variant_count())) {
    nb::list layouts;
    for (int index = 0; const char* layout : {"nt", "nn", "tn", "tt", "wgrad"}) {
      if (own.layouts.has(static_cast<GemmLayout>(index++))) layouts.append(layout);
    }
    rows.append(nb::make_tuple(name, name_of(own.backend), dtype_of(static_cast<int32_t>(own.dtype)), layouts,
                               formats_served_by(own), !own.fusions.has(Fusion::kNone), own.streams));
  }
  return rows;
}

}  // namespace

void define_tables(nb::module_& module) {
  module.attr("MAX_LORA_RANK") = RAGGEDMM_MAX_LORA_RANK;
  module.attr("MAX_EXTENT") = RAGGEDMM_MAX_EXTENT;
  module.attr("MAX_GROUPS") = RAGGEDMM_MAX_GROUPS;
  module.attr("TMA_ALIGNMENT") = kTmaAlignment;
  module.def("is_tma_stride", &is_tma_stride);
  module.def("formats", &formats);
  module.def("variants", &variants);
}

}  // namespace raggedmm::binding
