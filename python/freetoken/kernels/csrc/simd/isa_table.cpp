// Compiled once per instruction set, with ISA defined as its name.
#include "attention_tile.h"
#include "integer_tile.h"
#include "matmul_tile.h"
#include "quantize.h"
#include "row_ops.h"

#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)

namespace freetoken {

extern const Isa ISA = {
    NAME_OF(ISA), kTileRows, kTwinRows, kPanel, stage, multiply, multiply_twins, quantize, stage_integers,
    multiply_integers, attend, rms_norm, glu, row_max_or_nan, exp_sum,
};

}  // namespace freetoken
