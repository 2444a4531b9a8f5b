/* The arithmetic of `mma` and `wgmma`, on fragments where they lie in a warp's frame.
 *
 * One register of a fragment is a matrix of 8 rows and 16 bytes: lane `4 * row + n` holds word `n` of its row. Operands
 * are unpacked to `f32`, which holds their products exactly, and the sums of 8-bit integers too. Within each 16 bytes,
 * elements are kept by their place in a word and then by word. That order makes unpacking a vector operation; A and B
 * share it along K; and along N it puts the columns of each accumulator register side by side.
 */
#pragma once

#include "internal.h"

enum { MAX_DEPTH = 32 };

typedef u32 Words __attribute__((vector_size(16), aligned(4)));
typedef s32 SignedWords __attribute__((vector_size(16), aligned(4)));
typedef f32 Quad __attribute__((vector_size(16), aligned(4)));
typedef f32 Octet __attribute__((vector_size(32), aligned(4)));

/* 16 rows of A, and 8 columns of B. */
typedef f32 TileA[16][MAX_DEPTH];
typedef f32 TileB[MAX_DEPTH][8];

INLINE u32 *register_at(const Warp *warp, u32 offset) { return (u32 *)((u8 *)warp + offset); }

INLINE u32 per_word(Type type) { return type == TYPE_F16 || type == TYPE_BF16 ? 2 : type == TYPE_TF32 ? 1 : 4; }

/* Where the element of this index is kept, among 16-bit ones. */
INLINE u32 place_of(u32 index) { return (index & ~7u) + index % 2 * 4 + index % 8 / 2; }

INLINE Quad widen_f16(Words bits) {
    Words rest = bits & 0x7fff, tiny = (Words)(rest < 0x400), special = (Words)(rest >= 0x7c00);
    Words subnormal = (Words)(__builtin_convertvector((SignedWords)rest, Quad) * 0x1p-24f);
    Words normal = (rest << 13) + (112u << 23) + (special & 112u << 23);
    return (Quad)((bits & 0x8000) << 16 | (tiny & subnormal) | (~tiny & normal));
}

/* Moved into a half, its bits are the same number divided by 256. Only all ones is a NaN. */
INLINE Quad widen_e4m3(Words bits) {
    Words rest = bits & 0x7f;
    return widen_f16((bits & 0x80) << 8 | rest << 7 | ((Words)(rest == 0x7f) & 0x4000)) * 256;
}

/* 16 bytes to `4 * per_word(type)` values. */
INLINE void unpack(Type type, const void *bytes, f32 *values) {
    Words words = *(const Words *)bytes;
    Quad *out = (Quad *)values;
    switch (type) {
    case TYPE_F16: out[0] = widen_f16(words), out[1] = widen_f16(words >> 16); break;
    case TYPE_BF16: out[0] = (Quad)(words << 16), out[1] = (Quad)(words & 0xffff0000); break;
    case TYPE_TF32: out[0] = (Quad)(words & 0xffffe000); break;
    case TYPE_E5M2:
        for (int byte = 0; byte < 4; byte++) out[byte] = widen_f16((words >> 8 * byte & 0xff) << 8);
        break;
    case TYPE_E4M3:
        for (int byte = 0; byte < 4; byte++) out[byte] = widen_e4m3(words >> 8 * byte);
        break;
    default:
        for (int byte = 0; byte < 4; byte++) {
            Words top = words << (24 - 8 * byte);
            out[byte] =
                __builtin_convertvector(type == TYPE_S8 ? (SignedWords)top >> 24 : (SignedWords)(top >> 24), Quad);
        }
    }
}

/* 16 bytes of one column of B, which are the `part`th along K. */
INLINE void unpack_column(Type type, const void *bytes, TileB right, u32 column, u32 part) {
    f32 values[16];
    u32 count = 4 * per_word(type);
    unpack(type, bytes, values);
    for (u32 n = 0; n < count; n++) right[part * count + n][place_of(column)] = values[n];
}

#pragma GCC visibility push(hidden)

/* matrices.c */
void unpack_left(const MatrixInstruction *, const Warp *, const u32 *registers, TileA);
void multiply_tile(const MatrixInstruction *, TileA, TileB, u32 *const *c, u32 *const *d);

#pragma GCC visibility pop
