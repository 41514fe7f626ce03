// From a file's blocks to the layout of `packs.cuh`. A thread writes what one lane will read from one chunk.
#pragma once
#include "packs.cuh"

DEVICE u32 base3_digit(const u8* block, int j) {
    const int byte = j < 80 ? j % 16 : j < 120 ? 16 + j % 8 : 24 + j % 2;
    const int digit = j < 80 ? j / 16 : j < 120 ? (j - 80) / 8 : (j - 120) / 2;
    const u32 power = 0x511b090301ull >> 8 * digit & 0xff;  // of 3
    return (block[byte] * power & 0xff) * 3 >> 8;
}

// The codes of elements j..j+3 of a block, one to a byte.
DEVICE u32 four_codes(bool base3, bool binary, const u8* block, int j) {
    if (base3)
        return base3_digit(block, j) | base3_digit(block, j + 1) << 8 | base3_digit(block, j + 2) << 16 |
               base3_digit(block, j + 3) << 24;
    if (binary) return (block[2 + j / 8] >> j % 8 & 15) * 0x00204081 & 0x01010101;
    const u32 byte = block[2 + j / 4];
    return (byte | byte << 6 | byte << 12 | byte << 18) & 0x03030303;
}

// Rows and inputs past the matrix's edge get zero codes and scales.
DEVICE void repack_chunk(const Repack& job, int index) {
    const int columns = (job.width + CHUNK_WIDTH - 1) / CHUNK_WIDTH;
    const int tile = index / columns;
    const int column = index % columns;
    if (tile * TILE_ROWS >= job.rows) return;
    const int scales = row_scales(job.layout);
    const int block_width = CHUNK_WIDTH / scales;
    const int r = lane_id() / 4;
    const int q = lane_id() % 4;
    const int row = tile * TILE_ROWS + r;
    const int first = column * CHUNK_WIDTH;
    const u8* blocks = job.source + u64(row) * (job.width / block_width) * job.block_bytes;
    auto block_of = [&](int k) {
        return row < job.rows && first + k < job.width ? blocks + (first + k) / block_width * job.block_bytes : nullptr;
    };
    u8* chunk = job.target + (u64(tile) * job.tile_stride * columns + column) * chunk_bytes(job.layout);

    const int interleave = job.layout == BINARY ? 1 : 2;  // words that share out the 8 groups
    for (int start = 0; start < interleave; ++start) {
        for (int k = 16 * q; k < 16 * q + 16; k += 4) {
            u32 word = 0;
            for (int group = start; group < 8; group += interleave)
                if (const u8* block = block_of(group * GROUP))
                    word |= four_codes(job.base3, job.layout == BINARY, block, (group * GROUP + k) % block_width)
                            << code_shift(job.layout, group);
            *(u32*)(chunk + code_offset(job.layout, r, start * GROUP + k)) = word;
        }
    }
    for (int i = q; i < scales; i += 4) {
        const u8* block = block_of(i * block_width);
        ((u16*)(chunk + code_bytes(job.layout)))[r * scales + i] =
            block ? *(const u16*)(block + (job.base3 ? 26 : 0)) : 0;
    }
}
