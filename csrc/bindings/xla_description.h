// All that an XLA program holds about one pass: a line "name=value" for each field.
//
// It has no address or index, as an exported or cached program runs in other processes.
#pragma once

#include <functional>
#include <map>
#include <string_view>

#include "bindings/fields.h"

namespace te_attn::xla {

class Description final : public bindings::Fields {
 public:
  using Source = std::function<std::string(const std::string& name)>;

  explicit Description(std::string_view lines);
  // Starts empty and records each field that is read, so it holds just what the pass depends on.
  explicit Description(Source source) : source_(std::move(source)) {}

  std::string lines() const;

  int64_t integer(const std::string& name) const override;
  double real(const std::string& name) const override;
  std::string text(const std::string& name) const override;
  std::vector<int64_t> integers(const std::string& name) const override;
  std::vector<std::string> words(const std::string& name) const;

 private:
  Source source_;
  mutable std::map<std::string, std::string> values_;
};

}  // namespace te_attn::xla
