#pragma once
#include <cstdlib>
#include <string>
inline int dev(const std::string& name, int otherwise) {
  const char* value = std::getenv(("DEV_" + name).c_str());
  return value ? std::atoi(value) : otherwise;
}
