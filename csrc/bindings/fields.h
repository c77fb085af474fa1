// Plain data read by name, from a Python object or from the description in an XLA program.
#pragma once

#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "bindings/casters.h"

namespace te_attn::bindings {

class Fields {
 public:
  virtual ~Fields() = default;

  virtual int64_t integer(const std::string& name) const = 0;  // 0 or 1 for a flag
  virtual double real(const std::string& name) const = 0;
  virtual std::string text(const std::string& name) const = 0;
  virtual std::vector<int64_t> integers(const std::string& name) const = 0;

  bool flag(const std::string& name) const { return integer(name) != 0; }
  int count(const std::string& name) const {
    const int64_t value = integer(name);
    if (value != static_cast<int>(value)) throw py::value_error(name + " exceeds 2^31 - 1");
    return static_cast<int>(value);
  }
};

class PythonFields final : public Fields {
 public:
  explicit PythonFields(py::handle source) : source_(source) {}

  int64_t integer(const std::string& name) const override { return get<int64_t>(name); }
  double real(const std::string& name) const override { return get<double>(name); }
  std::string text(const std::string& name) const override { return get<std::string>(name); }
  std::vector<int64_t> integers(const std::string& name) const override {
    return get<std::vector<int64_t>>(name);
  }

 private:
  template <typename T>
  T get(const std::string& name) const {
    return source_.attr(name.c_str()).template cast<T>();
  }

  py::handle source_;
};

// From the fields of Python's `Problem`.
Problem read_problem(const Fields& source);

}  // namespace te_attn::bindings
