// What we use of XLA's foreign function interface, as versions 0.2 to 0.5 lay it out.
//
// XLA's own header would stamp the handler with one jaxlib's version. Older ones refuse that, and
// newer ones promise to take it for only a year.
#pragma once

#include <cstddef>
#include <cstdint>

namespace te_attn::xla::abi {

constexpr int kNewestMinorVersion = 5;

// Every struct of the interface starts so.
struct Header {
  size_t bytes;
  struct Extension* extensions;
};

struct Version {
  Header header;
  int major, minor;
};

struct Metadata {
  static constexpr uint32_t kRunsInCommandBuffers = 1;

  size_t bytes;
  Version version;
  uint32_t traits;
};

// With this kind of extension, a call only asks the handler about itself.
struct Extension {
  static constexpr int kMetadataQuery = 1;

  size_t bytes;
  int kind;
  Extension* next;
  Metadata* metadata;
};

struct Error;
struct Context;

struct ErrorRequest {
  static constexpr int kFailedPrecondition = 9;

  Header header;
  const char* message;
  int code;
};

struct StreamRequest {
  Header header;
  Context* context;
  void* stream;
};

struct Runtime {
  Header header;
  Version version;
  const void* internals;
  Error* (*create_error)(ErrorRequest*);
  void (*unused[3])();
  Error* (*get_stream)(StreamRequest*);
};

struct Buffer {
  Header header;
  int dtype;
  void* data;
  int64_t rank;
  const int64_t* sizes;
};

struct Buffers {
  Header header;
  int64_t count;
  const int* kinds;
  const Buffer* const* items;
};

struct Text {
  const char* data;
  size_t size;
};

struct Attributes {
  static constexpr int kText = 4;

  Header header;
  int64_t count;
  const int* kinds;
  const Text* const* names;
  const void* const* values;
};

struct CallFrame {
  Header header;
  const Runtime* runtime;
  Context* context;
  int stage;
  Buffers arguments, results;
  Attributes attributes;
};

}  // namespace te_attn::xla::abi
