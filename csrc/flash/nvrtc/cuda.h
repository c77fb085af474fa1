#pragma once

struct alignas(128) CUtensorMap {
  unsigned char opaque[128];
};
