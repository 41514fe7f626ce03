// Turns a file's blocks into a layout of `layouts.cuh`. A thread writes what one lane will read from one chunk.
#pragma once
#include "weights/layouts.cuh"

// One chunk's worth of a row. Past the matrix's edge, codes and scales are zero.
struct SourceRow {
    const Blocks& source;
    const u8* blocks;
    int width;

    DEVICE const u8* block(int k) const { return blocks + (k >> __popc(source.block_size - 1)) * source.block_bytes; }
    DEVICE u32 codes(int k) const {
        return k < width ? four_codes(source.type_id, block(k), k & (source.block_size - 1)) : 0;
    }
    DEVICE u16 scale(int k) const { return k < width ? block_scale(source, block(k)) : 0; }
    DEVICE float value(int k) const {
        return k < width ? block_element(source, block(k), k & (source.block_size - 1)) : 0;
    }
    DEVICE u16 byte_scale(int k, float top) const { return k < width ? ::byte_scale(source, block(k), top) : 0; }

    // Four lanes share a row, so each looks at a quarter of its codes.
    DEVICE bool lane_sees_fourth_code() const {
        u32 both_bits = 0;
        for (int k = lane_id() % 4 * 4; k < CHUNK_WIDTH; k += 16)
            both_bits |= codes(k) & codes(k) >> 1;
        return both_bits;
    }
};

DEVICE void repack_chunk(const RepackArgs& args, int index) {
    const int columns = (args.width + CHUNK_WIDTH - 1) / CHUNK_WIDTH;
    const int tile = index / columns;
    const int column = index % columns;
    if (tile * TILE_ROWS >= args.rows) return;
    const int row = tile * TILE_ROWS + lane_id() / 4;
    const int first = column * CHUNK_WIDTH;
    const u64 block = u64(row) * (args.width / args.source.block_size) + first / args.source.block_size;
    const SourceRow source = {args.source, args.source.data + block * args.source.block_bytes,
                              row < args.rows ? args.width - first : 0};
    if (args.fourth_code_flag && source.lane_sees_fourth_code()) *args.fourth_code_flag = 1;
    with_drafters_layout(args.layout, [&](auto layout) {
        layout.repack(args.destination + (u64(tile) * args.tile_stride * columns + column) * layout.CHUNK_BYTES,
                      source);
    });
}
