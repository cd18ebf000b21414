#pragma once
#include <cstdlib>
inline int lab(const char* name, int otherwise) {
  const char* value = getenv(name);
  return value ? atoi(value) : otherwise;
}
