// From a file's blocks to a layout of `layouts.cuh`. A thread writes what one lane will read from one chunk.
#pragma once
#include "layouts.cuh"

DEVICE u32 base3_digit(const u8* block, int j) {
    const int byte = j < 80 ? j % 16 : j < 120 ? 16 + j % 8 : 24 + j % 2;
    const int digit = j < 80 ? j / 16 : j < 120 ? (j - 80) / 8 : (j - 120) / 2;
    const u32 power = 0x511b090301ull >> 8 * digit & 0xff;  // of 3
    return (block[byte] * power & 0xff) * 3 >> 8;
}

// Of a block of one of Bonsai's packs: the weights j..j+3 plus one, one to a byte.
DEVICE u32 four_codes(int type_id, const u8* block, int j) {
    if (type_id == GGML_PTQ1_0) {
        u32 codes = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i)
            codes |= base3_digit(block, j + i) << 8 * i;
        return codes;
    }
    constexpr u32 SPREAD_BITS = 1 | 1 << 7 | 1 << 14 | 1 << 21;
    if (type_id == GGML_Q1_0) return ((block[2 + j / 8] >> j % 8 & 15) * SPREAD_BITS & EACH_BYTE) * 2;
    const u32 byte = block[2 + j / 4];
    return (byte | byte << 6 | byte << 12 | byte << 18) & 3 * EACH_BYTE;
}

DEVICE u16 pack_scale(const Blocks& source, const u8* block) {
    return *(const u16*)(block + (source.type_id == GGML_PTQ1_0 ? source.block_bytes - 2 : 0));
}

// One chunk's worth of a row. Past the matrix's edge, codes and scales are zero.
struct SourceRow {
    const Blocks& source;
    const u8* blocks;
    int width;

    DEVICE const u8* block(int k) const { return blocks + (k >> __popc(source.block_size - 1)) * source.block_bytes; }
    DEVICE u32 codes(int k) const {
        return k < width ? four_codes(source.type_id, block(k), k & (source.block_size - 1)) : 0;
    }
    DEVICE u16 scale(int k) const { return k < width ? pack_scale(source, block(k)) : 0; }
};

DEVICE void repack_chunk(const Repack& job, int index) {
    const int columns = (job.width + CHUNK_WIDTH - 1) / CHUNK_WIDTH;
    const int tile = index / columns;
    const int column = index % columns;
    if (tile * TILE_ROWS >= job.rows) return;
    const int row = tile * TILE_ROWS + lane_id() / 4;
    const int first = column * CHUNK_WIDTH;
    const u64 block = u64(row) * (job.width / job.source.block_size) + first / job.source.block_size;
    const SourceRow source = {job.source, job.source.data + block * job.source.block_bytes,
                              row < job.rows ? job.width - first : 0};
    with_layout(job.layout, [&](auto layout) {
        layout.repack(job.target + (u64(tile) * job.tile_stride * columns + column) * layout.CHUNK_BYTES, source);
    });
}
