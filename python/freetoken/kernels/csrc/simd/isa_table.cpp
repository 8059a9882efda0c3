// The table of one instruction set's inner loops. This file is compiled once per set, with ISA defined as its name.
#include "attention_tile.h"
#include "delta_rule_tile.h"
#include "kv_write.h"
#include "matmul_tile.h"
#include "quantize.h"
#include "quantized_tile.h"
#include "row_ops.h"

#define STRINGIFY(name) #name
#define EXPAND_AND_STRINGIFY(name) STRINGIFY(name)

namespace freetoken {

extern const Isa ISA = {
    .name = EXPAND_AND_STRINGIFY(ISA),
    .max_tile_rows = kMaxTileRows,
    .max_dual_tile_rows = kMaxDualTileRows,
    .panel_width = kPanelWidth,
    .pack_activations = pack_activations,
    .matmul_tile = matmul_tile,
    .matmul_dual_tile = matmul_dual_tile,
    .pack_stripes = pack_stripes,
    .quantized_matmul_tile = quantized_matmul_tile,
    .quantize = quantize,
    .write_kv = write_kv,
    .widen_kv_run = widen_kv_run,
    .attention_tile = attention_tile,
    .delta_rule_tile = delta_rule_tile,
    .rms_norm = rms_norm,
    .glu = glu,
    .softcap = softcap,
    .row_max_or_nan = row_max_or_nan,
    .block_maxima = block_maxima,
    .exp_and_sum = exp_and_sum,
    .min_random_bits = min_random_bits,
};

}  // namespace freetoken
