// How the eight words of codes that a lane has in `layout_masked.cuh` lie in a chunk: as they are, or in base 3.
#pragma once
#include "weights/chunk.cuh"

struct LaneWords {
    uint4 first;
    uint4 second;
};

template <class Sizes> struct PlainWords : Sizes {
    using Stored = LaneWords;

    template <class Read> static DEVICE Stored load(const u8* chunk, u32 lane, Read read) {
        const uint4 first = read((const uint4*)chunk + lane);
        return {first, Sizes::CODE_BITS == 1 ? first : read((const uint4*)chunk + 32 + lane)};
    }
    static DEVICE LaneWords expand(const Stored& stored) { return stored; }
    static DEVICE void store(u8* chunk, u32 lane, const u32* words) {
#pragma unroll
        for (int i = 0; i < Sizes::CODE_BITS; ++i)
            ((uint4*)chunk)[32 * i + lane] = {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
    }
};

// 26 bytes for 32, if no code is 3. Each byte of the first six words takes a fifth digit from the last two words,
// and holds all five as a fraction of 256. The eight codes that are left over stay as they are.
struct Base3Words : CompactSizes {
    static constexpr int WORDS = 6;
    static constexpr int MIDDLE = 32 * sizeof(uint4);
    static constexpr int TAIL = MIDDLE + 32 * sizeof(uint2);
    static_assert(TAIL + 32 * sizeof(u16) == CODE_BYTES, "gpu/abi.py disagrees");

    struct Stored {
        uint4 front;
        uint2 middle;
        u32 tail;  // a nibble for bytes 0, 2, 1 and 3: the highest code of word 6, then of word 7
    };

    template <class Read> static DEVICE Stored load(const u8* chunk, u32 lane, Read read) {
        return {read((const uint4*)chunk + lane), read((const uint2*)(chunk + MIDDLE) + lane),
                read((const u16*)(chunk + TAIL) + lane)};
    }

    // Times 3^n, a fraction carries its first n digits into the byte above. A digit is that prefix less three times
    // the one before, so the codes are sums of prefixes.
    static DEVICE LaneWords expand(const Stored& stored) {
        const u32 tail = stored.tail | stored.tail << 12;
        u32 words[8] = {stored.front.x,
                        stored.front.y,
                        stored.front.z,
                        stored.front.w,
                        stored.middle.x,
                        stored.middle.y,
                        tail << 6 & 0xc0 * EACH_BYTE,
                        tail << 4 & 0xc0 * EACH_BYTE};
#pragma unroll
        for (int i = 0; i < WORDS; ++i) {
            const u32 even = words[i] & 0x00ff00ff;
            const u32 odd = permute(words[i], 0, 0x4341);
            auto prefix = [&](u32 power) { return permute(even * power, odd * power, 0x7351); };
            words[i] = (prefix(3) * 4 + prefix(9)) * 4 + prefix(27) + prefix(81);
            words[WORDS + i / 3] += (prefix(243) - 3 * prefix(81)) << i % 3 * 2;
        }
        return {{words[0], words[1], words[2], words[3]}, {words[4], words[5], words[6], words[7]}};
    }

    static DEVICE void store(u8* chunk, u32 lane, const u32* words) {
        u32 fractions[WORDS] = {};
#pragma unroll
        for (int i = 0; i < WORDS; ++i)
            for (int shift = 0; shift < 32; shift += 8) {
                auto code = [&](int word, int place) { return words[word] >> (shift + 2 * place) & 3; };
                const u32 number =
                    81 * code(i, 3) + 27 * code(i, 2) + 9 * code(i, 1) + 3 * code(i, 0) + code(WORDS + i / 3, i % 3);
                fractions[i] |= (number * 256 + 242) / 243 << shift;
            }
        const u32 nibbles = (words[6] >> 6 & 3 * EACH_BYTE) | (words[7] >> 4 & 12 * EACH_BYTE);
        ((uint4*)chunk)[lane] = {fractions[0], fractions[1], fractions[2], fractions[3]};
        ((uint2*)(chunk + MIDDLE))[lane] = {fractions[4], fractions[5]};
        ((u16*)(chunk + TAIL))[lane] = nibbles | nibbles >> 12;
    }
};
