// Holds fp8.h to the golden vectors:
//
//   c++ -std=c++17 -O2 test_fp8.cpp -o test_fp8
//   kernelproof vectors | ./test_fp8
#include <cstdio>
#include <cstring>
#include <map>
#include <string>

#include "fp8.h"

int main() {
  const std::map<std::string, fp8::Format> formats{
      {"e4m3", fp8::E4M3}, {"e4m3fnuz", fp8::E4M3FNUZ}, {"e5m2", fp8::E5M2}};
  int version, promised, count = 0, wrong = 0;
  if (std::scanf("kernelproof-vectors %d %d", &version, &promised) != 2 || version != 1) {
    std::puts("these are not vectors of version 1");
    return 1;
  }
  char action[32], name[32], kind[32];
  uint32_t input, wanted, got;
  for (; std::scanf("%31s %31s %x %x %31s", action, name, &input, &wanted, kind) == 5; count++) {
    const fp8::Format format = formats.at(name);
    float value;
    if (!std::strcmp(action, "decode")) {
      value = fp8::decode(uint8_t(input), format);
      std::memcpy(&got, &value, 4);
    } else {
      std::memcpy(&value, &input, 4);
      got = fp8::encode(value, format, !std::strcmp(action, "encode-saturating"));
      value = fp8::decode(uint8_t(got), format);
    }
    if (std::strcmp(kind, "nan") ? got == wanted : std::isnan(value)) continue;
    std::printf("%s %s %x gives %x, should give %x (%s)\n", action, name, input, got, wanted, kind);
    wrong++;
  }
  std::printf("%d of %d vectors read, %d wrong\n", count, promised, wrong);
  return wrong || count != promised;
}
