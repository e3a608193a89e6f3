"""Asks Vulkan what it runs on. WebGPU takes a software driver without a word where there is no other."""

import ctypes
import functools
import struct

_INSTANCE_CREATE_INFO = struct.pack("i60x", 1)  # Its `sType`; every other field is zero.
# `VkPhysicalDeviceProperties` up to `deviceType` and `deviceName`, with room for the rest.
_PROPERTIES = struct.Struct("16xi256s1024x")
_TYPE_CPU = 4


@functools.cache
def vulkan_devices() -> dict[str, bool]:
    """Each device's name, and whether it is emulated on the CPU. Slow: it loads every driver."""
    try:
        loader = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return {}
    instance, count = ctypes.c_void_p(), ctypes.c_uint32()
    if loader.vkCreateInstance(_INSTANCE_CREATE_INFO, None, ctypes.byref(instance)):
        return {}
    loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), None)
    handles = (ctypes.c_void_p * count.value)()
    loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles)
    devices = {}
    for handle in handles:
        properties = ctypes.create_string_buffer(_PROPERTIES.size)
        loader.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), properties)
        kind, name = _PROPERTIES.unpack(properties.raw)
        devices[name.partition(b"\0")[0].decode()] = kind == _TYPE_CPU
    loader.vkDestroyInstance(instance, None)
    return devices
