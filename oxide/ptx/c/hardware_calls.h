/* What a kernel that uses tensor cores, asynchronous copies, mbarriers or clusters calls in `hardware/`.
 *
 * Addresses are the host's, and `access` is a position in the kernel's `accesses`. A call that is misused reports that
 * and does nothing; the thread stops at its next loop or suspension.
 */
#pragma once

#include "kernel.h"

extern const struct Hardware oxide_hardware;

#define CALLER Block *block, Warp *warp, u32 lane

/* Up to `TYPE_TF32_FLUSHED`, these are the values of `CUtensorMapDataType`. */
typedef enum {
    TYPE_U8,
    TYPE_U16,
    TYPE_U32,
    TYPE_S32,
    TYPE_U64,
    TYPE_S64,
    TYPE_F16,
    TYPE_F32,
    TYPE_F64,
    TYPE_BF16,
    TYPE_F32_FLUSHED,
    TYPE_TF32,
    TYPE_TF32_FLUSHED,
    TYPE_S8,
    TYPE_E4M3,
    TYPE_E5M2,
} Type;

/* ---- Matrices ---- */

typedef enum {
    MATRIX_MMA,
    MATRIX_LOAD,
    MATRIX_STORE,
    MATRIX_TRANSPOSE,
    MATRIX_WGMMA,
    MATRIX_FENCE,
    MATRIX_COMMIT,
    MATRIX_WAIT,
} MatrixOpcode;

/* An instruction that a whole warp or warpgroup runs at once, on registers where they lie in each warp's frame. */
typedef struct MatrixInstruction {
    MatrixOpcode opcode;
    Type a, b, d;
    u32 m, n, k;
    u32 count; /* Of the matrices that it moves, or of the groups that it leaves in flight. */
    u32 access;
    u8 transposes_a, transposes_b, negates, saturates, a_in_registers;
    u8 may_lack_fence;    /* Some path changes its registers after the last `wgmma.fence`. */
    const u32 *registers; /* Offsets in the frame: those that it writes, and then those that it reads. */
} MatrixInstruction;

#define AT(name) __builtin_offsetof(Frame, name)

/* Comes before an instruction that may touch a register of the wgmma `access`. */
void oxide_wgmma_touch(CALLER, u32 access, const char *location);
/* Comes before an instruction that changes a register which a wgmma may use with no fence in between. */
void oxide_wgmma_unfence(CALLER, const char *location);

/* ---- mbarriers ---- */

void oxide_mbarrier_init(CALLER, u32 access, u64 address, u32 count);
void oxide_mbarrier_invalidate(CALLER, u32 access, u64 address);
/* Expects `bytes` more, and arrives `count` times. Returns the phase, and above it the pending count, from before. */
u64 oxide_mbarrier_arrive(CALLER, u32 access, u64 address, u32 count, u32 bytes, int drops);
void oxide_mbarrier_expect(CALLER, u32 access, u64 address, s64 bytes);
/* If this is false, the thread must suspend at a `SITE_MBARRIER`. */
int oxide_mbarrier_test(CALLER, u32 access, u64 address, u32 parity);

/* ---- Copies. Each has three accesses in a row: its source, its destination and its mbarrier. ---- */

typedef enum { REPLACE, ADD, MINIMUM, MAXIMUM, INCREMENT, DECREMENT, AND, OR, XOR } Reduction;

/* What a bulk copy does besides moving bytes. */
typedef struct {
    u64 barrier; /* Without one, the copy joins the thread's next bulk group. */
    u32 multicasts, ranks;
    Reduction reduction;
    Type type;
} Delivery;

void oxide_copy_piece(CALLER, u32 access, u64 to, u64 from, u32 bytes_read);
void oxide_copy_bulk(CALLER, u32 access, u64 to, u64 from, u32 bytes, const Delivery *);
void oxide_copy_box(CALLER, u32 access, u64 tile, u64 map, u32 rank, const s32 *corner, const Delivery *);
void oxide_copy_value(CALLER, u32 access, u64 to, const void *value, const Delivery *);
void oxide_copy_arrive(CALLER, u32 access, u64 barrier, int increments);
void oxide_copy_commit(CALLER, int bulk);
void oxide_copy_wait(CALLER, u32 groups_left);
void oxide_copy_wait_bulk(CALLER, u32 groups_left, int reads_only);

/* ---- Clusters. Waiting is a suspension at a `SITE_CLUSTER_BARRIER`. ---- */

void oxide_cluster_arrive(CALLER, u32 access);
