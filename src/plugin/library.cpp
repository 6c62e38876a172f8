#include "plugin/library.hpp"

#include <dlfcn.h>
#include <link.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <system_error>

#include "core/text.hpp"

namespace regard::plugins {
namespace {

namespace fs = std::filesystem;

template <class Header>
bool read_at(std::ifstream& file, std::uint64_t offset, Header& header) {
  file.seekg(static_cast<std::streamoff>(offset));
  return static_cast<bool>(file.read(reinterpret_cast<char*>(&header), sizeof(header)));
}

/// `dlopen` waits for ever on a pipe, and dies of SIGBUS on a library that was cut short.
void check_whole(const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (error) fail(error.message());
  if (!fs::is_regular_file(status)) fail("it is not a regular file");
  std::ifstream file(path, std::ios::binary);
  if (!file) fail(std::generic_category().message(errno));

  ElfW(Ehdr) header{};
  if (!read_at(file, 0, header) || std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) {
    fail("it is not a shared library");
  }
  if (header.e_phentsize != sizeof(ElfW(Phdr))) fail("it was built for another kind of processor");
  const std::uintmax_t bytes = fs::file_size(path, error);
  for (int index = 0; index < header.e_phnum; ++index) {
    ElfW(Phdr) segment{};
    if (!read_at(file, header.e_phoff + index * sizeof(segment), segment) ||
        segment.p_offset > bytes || segment.p_filesz > bytes - segment.p_offset) {
      fail("it is cut short, at ", bytes, " bytes");
    }
  }
}

}  // namespace

const RegardPlugin& open_library(const fs::path& path) {
  check_whole(path);
  // With a slash in the name, nothing is searched. The handle is never closed: the library's
  // constructors have run, and may have left pointers to it.
  void* library = dlopen(fs::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail(dlerror());
  auto* entry = reinterpret_cast<decltype(&regard_plugin)>(dlsym(library, "regard_plugin"));
  if (entry == nullptr) fail("it is not a Regard plugin: it exports no regard_plugin function");
  const RegardPlugin* table = entry();
  if (table == nullptr) fail("its regard_plugin function returned null");
  if (table->major != REGARD_PLUGIN_MAJOR) {
    fail("it was built for version ", table->major, " of the plugin ABI, and this release has ",
         "version ", REGARD_PLUGIN_MAJOR);
  }
  return *table;
}

}  // namespace regard::plugins
