// Reads the safetensors file that kernelproof gives a program, and writes one in return.
// It relies on what the protocol promises of the header, and is no general parser. Little-endian only.
#pragma once

#include <cstdint>
#include <cstring>
#include <fstream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

struct Tensor {
  std::string dtype;
  std::vector<size_t> shape;
  std::vector<char> bytes;

  template <class T>
  T at(size_t index) const {
    T value;
    std::memcpy(&value, bytes.data() + index * sizeof(T), sizeof(T));
    return value;
  }
};

class Operands {
 public:
  explicit Operands(const char* path) : file_(path, std::ios::binary) {
    file_.exceptions(std::ios::failbit | std::ios::badbit);
    uint64_t length;
    file_.read(reinterpret_cast<char*>(&length), 8);
    header_.resize(length);
    file_.read(header_.data(), length);
  }

  // Empty if there is no such key.
  std::string metadata(const std::string& key) const {
    return between(between(header_, "\"__metadata__\":{", '}'), '"' + key + "\":\"", '"');
  }

  Tensor tensor(const std::string& name) {
    const std::string entry = between(header_, '"' + name + "\":{", '}');
    if (entry.empty()) throw std::runtime_error("there is no operand " + name);
    const auto offsets = numbers(between(entry, "\"data_offsets\":[", ']'));
    Tensor tensor{between(entry, "\"dtype\":\"", '"'), numbers(between(entry, "\"shape\":[", ']')),
                  std::vector<char>(offsets.at(1) - offsets.at(0))};
    file_.seekg(8 + header_.size() + offsets[0]).read(tensor.bytes.data(), tensor.bytes.size());
    return tensor;
  }

 private:
  static std::string between(const std::string& text, const std::string& before, char after) {
    const size_t found = text.find(before), start = found + before.size();
    return found == std::string::npos ? "" : text.substr(start, text.find(after, start) - start);
  }

  static std::vector<size_t> numbers(const std::string& list) {
    std::vector<size_t> found;
    std::istringstream stream(list);
    for (std::string each; std::getline(stream, each, ',');) found.push_back(std::stoull(each));
    return found;
  }

  std::ifstream file_;
  std::string header_;
};

inline void write_outputs(const char* path, const std::map<std::string, const Tensor*>& outputs) {
  std::ostringstream text;
  size_t end = 0;
  const char* separator = "{";
  for (const auto& [name, tensor] : outputs) {
    text << separator << '"' << name << "\":{\"dtype\":\"" << tensor->dtype << "\",\"shape\":[";
    for (size_t i = 0; i < tensor->shape.size(); i++) text << (i ? "," : "") << tensor->shape[i];
    text << "],\"data_offsets\":[" << end << ',' << end + tensor->bytes.size() << "]}";
    end += tensor->bytes.size();
    separator = ",";
  }
  const std::string header = text.str() + '}';
  const uint64_t length = header.size();
  std::ofstream file(path, std::ios::binary);
  file.exceptions(std::ios::failbit | std::ios::badbit);
  file.write(reinterpret_cast<const char*>(&length), 8) << header;
  for (const auto& output : outputs) file.write(output.second->bytes.data(), output.second->bytes.size());
  file.close();
}
