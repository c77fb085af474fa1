#include "bindings/xla_description.h"

#include <iterator>
#include <locale>
#include <sstream>

namespace te_attn::xla {
namespace {

template <typename T>
std::vector<T> parse(const std::string& text) {
  std::istringstream stream(text);
  stream.imbue(std::locale::classic());
  return {std::istream_iterator<T>(stream), {}};
}

template <typename T>
T parse_number(const std::string& name, const std::string& text) {
  const std::vector<T> numbers = parse<T>(text);
  if (numbers.size() != 1) throw std::invalid_argument(name + " is '" + text + "', not a number");
  return numbers[0];
}

}  // namespace

Description::Description(std::string_view lines) {
  std::istringstream stream{std::string(lines)};
  for (std::string name; std::getline(stream, name, '=');) std::getline(stream, values_[name]);
}

std::string Description::lines() const {
  std::string lines;
  for (const auto& [name, value] : values_) lines += name + '=' + value + '\n';
  return lines;
}

std::string Description::text(const std::string& name) const {
  if (const auto found = values_.find(name); found != values_.end()) return found->second;
  if (source_) return values_[name] = source_(name);
  throw std::invalid_argument("this program does not give '" + name +
                              "', so another build of te_attn lowered it; lower it again");
}

int64_t Description::integer(const std::string& name) const {
  return parse_number<int64_t>(name, text(name));
}

double Description::real(const std::string& name) const {
  return parse_number<double>(name, text(name));
}

std::vector<int64_t> Description::integers(const std::string& name) const {
  return parse<int64_t>(text(name));
}

std::vector<std::string> Description::words(const std::string& name) const {
  return parse<std::string>(text(name));
}

}  // namespace te_attn::xla
