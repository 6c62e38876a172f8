#include <chrono>
#include <utility>

#include "core/devices.hpp"
#include "plugin/abi.hpp"
#include "plugin/adapters.hpp"

namespace regard::plugins {
namespace {

std::vector<std::string> to_names(const char* const* list) {
  const std::vector<const char*> names = entries(list);
  return {names.begin(), names.end()};
}

class PluginDevice final : public Platform {
 public:
  PluginDevice(const RegardPlatform& table, DeviceInfo info)
      : table_(table), info_(std::move(info)) {}

  std::string name() const override { return concat(info_.device); }
  const DeviceInfo& info() const override { return info_; }

  std::vector<std::string> candidates(const Config& config) const override {
    const bool own_order = config.vision && table_.vision_order != nullptr;
    return to_names(own_order ? table_.vision_order : table_.order);
  }

  Buffer allocate(std::size_t bytes) const override {
    void* memory = nullptr;
    call(table_.allocate, std::max<std::size_t>(bytes, 1), &memory);
    if (memory == nullptr) throw std::bad_alloc();
    return {memory, [this](void* held) { table_.release(table_.context, index(), held); }};
  }

  void copy(Direction direction, void* to, const void* from, std::size_t bytes,
            Stream stream) const override {
    if (bytes == 0) return;
    call(direction == Direction::to_device ? table_.upload : table_.download, stream, to, from,
         bytes);
  }

  double time(const std::function<void(Stream)>& work) const override {
    call(table_.synchronize, nullptr);
    const auto start = std::chrono::steady_clock::now();
    work(nullptr);
    call(table_.synchronize, nullptr);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  void write_kv(const CacheWrite& /*write*/, Stream /*stream*/) const override {
    refuse("write_kv");
  }
  void merge(const Merge& /*merge*/, Stream /*stream*/) const override { refuse("merge"); }
  void rotary(const Rotation& /*rotation*/, Stream /*stream*/) const override { refuse("rotary"); }

 private:
  int index() const { return info_.device.index; }

  template <class Function, class... Arguments>
  void call(Function* function, Arguments... arguments) const {
    throw_if(attempt(function, table_.context, index(), arguments...), "platform", table_.name);
  }

  [[noreturn]] void refuse(std::string_view operation) const {
    fail("the arrays are on ", name(), ", a plugin's platform, which has attention but no ",
         operation);
  }

  RegardPlatform table_;
  DeviceInfo info_;
};

}  // namespace

DeviceFamily adapt(const RegardPlatform& platform) {
  const RegardPlatform table = read(platform, "RegardPlatform");
  require_identifier("a platform", text_or(table.name));
  if (table.allocate == nullptr || table.release == nullptr || table.upload == nullptr ||
      table.download == nullptr) {
    fail("platform '", table.name, "' lacks one of allocate, release, upload and download");
  }
  DeviceFamily family{.type = device_type_named(table.name),
                      .dlpack_type = table.dlpack_type,
                      .why_none = "its plugin found no device"};
  for (const RegardDevice* given : entries(table.devices)) {
    const RegardDevice device = read(*given, "RegardDevice");
    const int index = static_cast<int>(family.devices.size());
    if (device.index != index) {
      fail("device ", index, " of platform '", table.name, "' has the index ", device.index);
    }
    const std::string product = text_or(device.product);
    family.devices.push_back(std::make_unique<PluginDevice>(
        table, DeviceInfo{.device = {family.type, index},
                          .product = product.empty() ? table.name : product,
                          .compute_capability = device.compute_capability,
                          .cores = device.cores}));
  }
  return family;
}

}  // namespace regard::plugins
