// Reads torch's tensors and options, without libtorch and without calling Python.
//
// A tensor's address and shape come from DLPack's C exchange API. The rest is read where it lies in torch's C++
// objects, at offsets that shoal/_torch/layout.py has measured on the torch that is running.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <cstring>
#include <optional>
#include <span>

namespace shoal {

template <typename T>
T read_at(const void* base, int offset) {
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(base) + offset, sizeof value);
  return value;
}

// DLPackExchangeAPI of DLPack 1, as far as it is used here.
struct ExchangeApi {
  uint32_t major, minor;
  const void* earlier_version;
  const void* owning_functions[3];
  int (*describe)(void* tensor, nanobind::dlpack::dltensor* out);
};

// A CPU tensor whose memory is simply its elements, in order, and is not empty.
struct PlainTensor {
  std::byte* data;
  uint64_t bytes;
  uint16_t dtype;                  // torch's number, as DLPack gives several dtypes one code
  std::span<const int64_t> shape;  // valid until Python runs
};

struct TensorLayout {
  const ExchangeApi* api;
  std::array<nanobind::object, 2> types;
  std::array<uint64_t, 2> plain_keys;  // the sets of dispatch keys that a plain tensor may have
  int impl;                            // in the Python object
  int keys, dtype, storage;            // in its TensorImpl
  int storage_data, storage_bytes;     // in its StorageImpl

  std::optional<PlainTensor> read(PyObject* object) const {
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    if (type != types[0].ptr() && type != types[1].ptr()) return {};
    const auto* tensor = read_at<const void*>(object, impl);
    // This rules out other devices and layouts, conjugate and negative views, and every kind of wrapper.
    if (const auto set = read_at<uint64_t>(tensor, keys); set != plain_keys[0] && set != plain_keys[1]) return {};
    nanobind::dlpack::dltensor described;
    if (api->describe(object, &described)) {
      PyErr_Clear();
      return {};
    }
    int64_t count = 1;
    for (int32_t i = described.ndim; i-- > 0; count *= described.shape[i])
      if (described.shape[i] != 1 && described.strides && described.strides[i] != count) return {};
    const int64_t bytes = count * (described.dtype.bits * described.dtype.lanes / 8);
    const auto* memory = read_at<const void*>(tensor, storage);
    if (!bytes || !memory) return {};
    // The storage may have been resized since the tensor was made, as FSDP does.
    const uintptr_t start = reinterpret_cast<uintptr_t>(described.data) + described.byte_offset;
    const auto offset = static_cast<int64_t>(start - read_at<uintptr_t>(memory, storage_data));
    if (!start || offset < 0 || offset + bytes > read_at<int64_t>(memory, storage_bytes)) return {};
    return PlainTensor{reinterpret_cast<std::byte*>(start), static_cast<uint64_t>(bytes),
                       read_at<uint16_t>(tensor, dtype), {described.shape, static_cast<size_t>(described.ndim)}};
  }
};

// The defaults are torch's.
struct Options {
  uint8_t op = 0;
  int64_t root_rank = 0;
  int64_t root_tensor = 0;
  int64_t timeout_ms = -1;
  bool is_async = true;
};

// Of one of torch's classes of options.
struct OptionsLayout {
  nanobind::object type;
  int value;                                             // in the Python object
  int op, root_rank, root_tensor, timeout_ms, is_async;  // in its C++ value, or -1

  bool read(PyObject* object, Options& options) const {
    if (reinterpret_cast<PyObject*>(Py_TYPE(object)) != type.ptr()) return false;
    const auto* fields = read_at<const void*>(object, value);
    if (!fields) return false;
    auto read_field = [&]<typename T>(T& field, int offset) {
      if (offset >= 0) field = read_at<T>(fields, offset);
    };
    read_field(options.op, op);
    read_field(options.root_rank, root_rank);
    read_field(options.root_tensor, root_tensor);
    read_field(options.timeout_ms, timeout_ms);
    read_field(options.is_async, is_async);
    return true;
  }
};

}  // namespace shoal
