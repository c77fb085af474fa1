// One wgmma instruction of each width: sums (+)= left * right, with 64 rows and a depth of 16.
#pragma once

#include "flash/tile/fragment.cuh"

namespace te_attn::flash::sm90 {

// Inline assembly wants every register spelled out, hence the macros.
// clang-format off
#define TE_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define TE_NAMES_16 TE_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TE_NAMES_24 TE_NAMES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23"
#define TE_NAMES_32 TE_NAMES_24 \
  ", %24, %25, %26, %27, %28, %29, %30, %31"
#define TE_NAMES_36 TE_NAMES_32 ", %32, %33, %34, %35"
#define TE_NAMES_40 TE_NAMES_36 ", %36, %37, %38, %39"
#define TE_NAMES_48 TE_NAMES_40 \
  ", %40, %41, %42, %43, %44, %45, %46, %47"
#define TE_NAMES_56 TE_NAMES_48 \
  ", %48, %49, %50, %51, %52, %53, %54, %55"
#define TE_NAMES_64 TE_NAMES_56 \
  ", %56, %57, %58, %59, %60, %61, %62, %63"
#define TE_NAMES_80 TE_NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define TE_NAMES_96 TE_NAMES_80 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define TE_NAMES_112 TE_NAMES_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define TE_NAMES_128 TE_NAMES_112 \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define TE_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define TE_SUMS_8(i) TE_SUMS_4(i), TE_SUMS_4(i + 4)
#define TE_SUMS_16(i) TE_SUMS_8(i), TE_SUMS_8(i + 8)
#define TE_SUMS_24(i) TE_SUMS_16(i), TE_SUMS_8(i + 16)
#define TE_SUMS_32(i) TE_SUMS_16(i), TE_SUMS_16(i + 16)
#define TE_SUMS_36(i) TE_SUMS_32(i), TE_SUMS_4(i + 32)
#define TE_SUMS_40(i) TE_SUMS_32(i), TE_SUMS_8(i + 32)
#define TE_SUMS_48(i) TE_SUMS_32(i), TE_SUMS_16(i + 32)
#define TE_SUMS_56(i) TE_SUMS_32(i), TE_SUMS_24(i + 32)
#define TE_SUMS_64(i) TE_SUMS_32(i), TE_SUMS_32(i + 32)
#define TE_SUMS_80(i) TE_SUMS_64(i), TE_SUMS_16(i + 64)
#define TE_SUMS_96(i) TE_SUMS_64(i), TE_SUMS_32(i + 64)
#define TE_SUMS_128(i) TE_SUMS_64(i), TE_SUMS_64(i + 64)

#define TE_WGMMA(type, width, count, flag, operands, transposes, ...)                        \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " flag ", 0;"                           \
               "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type           \
               " {" TE_NAMES_##count "}, " operands ", adds, 1, 1, " transposes "; }"        \
               : TE_SUMS_##count(0) : "r"(static_cast<int>(adds)), __VA_ARGS__)

#define TE_WGMMA_OF_ELEMENT(...)                     \
  if constexpr (std::is_same_v<Element, __half>) {   \
    TE_WGMMA("f16", __VA_ARGS__);                    \
  } else {                                           \
    TE_WGMMA("bf16", __VA_ARGS__);                   \
  }

// `count` is the number of sums, and so also the number of the first operand after them.
#define TE_DEFINE_WGMMA(width, count, n1, n2, n3, n4, n5)                                    \
  /* Both operands in shared memory, summed over their rows or over their columns. */        \
  template <typename Element, bool kSumsRows>                                                \
  TE_DEVICE void wgmma(float (&sums)[count], uint64_t left, uint64_t right, bool adds) {     \
    TE_WGMMA_OF_ELEMENT(width, count, "%" #count, "%" #n1 ", %" #n2, "%" #n3 ", %" #n3,      \
                        "l"(left), "l"(right), "n"(static_cast<int>(kSumsRows)))             \
  }                                                                                          \
  /* The left operand in registers, and the right one summed over its rows. */               \
  template <typename Element>                                                                \
  TE_DEVICE void wgmma(float (&sums)[count], const uint32_t (&left)[4], uint64_t right,      \
                       bool adds) {                                                          \
    TE_WGMMA_OF_ELEMENT(width, count, "%" #count,                                            \
                        "{%" #n1 ", %" #n2 ", %" #n3 ", %" #n4 "}, %" #n5, "1",              \
                        "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right))  \
  }
// clang-format on

TE_DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13)
TE_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21)
TE_DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29)
TE_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37)
TE_DEFINE_WGMMA(72, 36, 37, 38, 39, 40, 41)
TE_DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45)
TE_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53)
TE_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69)
TE_DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85)
TE_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101)
TE_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133)

}  // namespace te_attn::flash::sm90
