// A software codec for the 8-bit float formats. It rounds to nearest, with ties to even.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace fp8 {

struct Format {
  int mantissa_bits, bias;
  uint8_t max_code, nan_code;  // max_code is that of the largest finite value
  bool has_infinity;           // the code after max_code
  bool has_negative_zero;      // or else 0x80 is NaN
};

constexpr Format E4M3{3, 7, 0x7E, 0x7F, false, true};
constexpr Format E4M3FNUZ{3, 8, 0x7F, 0x80, false, false};
constexpr Format E5M2{2, 15, 0x7B, 0x7E, true, true};

inline float decode(uint8_t code, Format f) {
  const int magnitude = code & 0x7F;
  const float sign = code & 0x80 ? -1.0f : 1.0f;
  if (code == 0x80 && !f.has_negative_zero) return NAN;
  if (magnitude > f.max_code) return f.has_infinity && magnitude == f.max_code + 1 ? sign * INFINITY : NAN;
  const int exponent = std::max(magnitude >> f.mantissa_bits, 1);
  const int significand = magnitude - ((exponent - 1) << f.mantissa_bits);
  return sign * std::ldexp(float(significand), exponent - f.bias - f.mantissa_bits);
}

inline uint8_t encode(float x, Format f, bool saturate = true) {
  if (std::isnan(x)) return f.nan_code;
  const float magnitude = std::min(std::fabs(x), 1e9f);  // finite, and past every format's range
  const int exponent = std::max(std::ilogb(magnitude), 1 - f.bias);
  const int steps = int(std::nearbyint(std::ldexp(magnitude, f.mantissa_bits - exponent)));
  int code = ((exponent + f.bias - 1) << f.mantissa_bits) + steps;  // a carry runs into the exponent
  if (code > f.max_code) {
    if (!saturate && !f.has_infinity) return f.nan_code;
    code = saturate ? f.max_code : f.max_code + 1;
  }
  return uint8_t(std::signbit(x) && (code || f.has_negative_zero) ? code | 0x80 : code);
}

}  // namespace fp8
