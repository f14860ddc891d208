// An FP8 KV store as a program that kernelproof can check:
//
//   c++ -std=c++17 -O2 kv_store.cpp -o kv_store
//   kernelproof check kv_store kv_store_fnuz --kernel ./kv_store
//
// Do not use -ffast-math: the contract is true division, and NaN must survive.
#include <iostream>

#include "fp8.h"
#include "tensors.h"

static float from_bf16(uint16_t bits) {
  const uint32_t wide = uint32_t(bits) << 16;
  float value;
  std::memcpy(&value, &wide, 4);
  return value;
}

static float from_f16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
  const float magnitude = exponent == 31 ? (mantissa ? NAN : INFINITY)
                          : exponent     ? std::ldexp(float(1024 + mantissa), exponent - 25)
                                         : std::ldexp(float(mantissa), -24);
  return bits >> 15 ? -magnitude : magnitude;
}

static float load(const Tensor& tensor, size_t index) {
  if (tensor.dtype == "F32") return tensor.at<float>(index);
  return (tensor.dtype == "BF16" ? from_bf16 : from_f16)(tensor.at<uint16_t>(index));
}

// source is [tokens, heads, size], and cache is [blocks, block_size, heads, size].
static void store(const Tensor& source, Tensor& cache, const Tensor& slots, float scale) {
  const fp8::Format format = cache.dtype == "F8_E4M3FNUZ" ? fp8::E4M3FNUZ : fp8::E4M3;
  const size_t width = source.shape[1] * source.shape[2];
  for (size_t token = 0; token < source.shape[0]; token++) {
    const int64_t slot = slots.at<int64_t>(token);
    if (slot < 0) continue;
    for (size_t i = 0; i < width; i++)
      cache.bytes[slot * width + i] = char(fp8::encode(load(source, token * width + i) / scale, format));
  }
}

static int refuse(const std::string& reason) {
  std::cerr << reason << '\n';
  return 65;
}

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("usage: kv_store IN.safetensors OUT.safetensors");
  Operands in(argv[1]);
  if (in.metadata("kernelproof") != "1") throw std::runtime_error("only version 1 of the protocol is known");
  if (in.metadata("operation") != "kv_store") return refuse("this program is a kv_store");
  Tensor k_cache = in.tensor("k_cache"), v_cache = in.tensor("v_cache");
  if (k_cache.dtype == "F8_E5M2") return refuse("E5M2 caches are not supported");
  const Tensor slots = in.tensor("slot_mapping");
  store(in.tensor("k"), k_cache, slots, in.tensor("k_scale").at<float>(0));
  store(in.tensor("v"), v_cache, slots, in.tensor("v_scale").at<float>(0));
  write_outputs(argv[2], {{"k_cache", &k_cache}, {"v_cache", &v_cache}});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
