// A scheduling barrier for ptxas, written `if (sched_barrier(params, id)) break;`.
//
// ptxas hoists loads and MMAs as early as its estimate of register pressure allows, and then finds that it must spill.
// It moves neither across a branch, so this gives it one that is never taken: `work_tiles` is never negative. Each use
// on one path needs its own positive `id`, or the compiler would know the answer from the use before and drop it.
#pragma once
#include <params.cuh>

INLINE bool sched_barrier(const FwdParams& params, int id) { return params.work_tiles == -id; }
