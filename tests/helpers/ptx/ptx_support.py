"""Hand-written PTX kernels, on a simulated card or, with `--card`, on a real one through its driver's JIT."""

from dataclasses import replace

import numpy as np

from infc.simulator.driver import SimulatedDriver, simulated_card
from infc.simulator.modules import ModuleImage
from infc.targets.catalog import cards
from infc.targets.cuda.cubin import Cubin

SHARED_BYTES = 48 * 1024


def module(body, pointers, capability):
    """The kernel `probe`. It starts with its pointers in %a0 and on, and with %t, %block and %smem set."""
    parameters = ", ".join(f".param .u64 p{index}" for index in range(pointers))
    loads = "".join(f"ld.param.u64 %a{index}, [p{index}];\n" for index in range(pointers))
    return f""".version {8.8 if capability > 90 else 8.7}
.target sm_{capability}{"a" * (capability >= 90)}
.address_size 64
.extern .shared .align 1024 .b8 smem[];
.visible .entry probe({parameters})
{{
.reg .pred %p<8>; .reg .b8 %b<8>; .reg .b16 %h<16>; .reg .b32 %r<300>, %t, %block, %smem; .reg .b64 %d<16>, %a<8>;
{loads}mov.u32 %t, %tid.x; mov.u32 %block, %ctaid.x; mov.u32 %smem, smem;
{body}
ret;
}}
"""


class Card:
    def __init__(self, driver):
        self.driver, self.capability = driver, driver.cards()[0].capability
        self.is_simulated = isinstance(driver, SimulatedDriver)
        self.context = driver.retain_context(0)

    @classmethod
    def simulated(cls, capability):
        return cls(SimulatedDriver([replace(simulated_card(cards()["h100"]), capability=capability)]))

    @classmethod
    def real(cls):
        from infc.runtime.devices.cuda.bindings import BindingsDriver

        return cls(BindingsDriver())

    def load(self, source, pointers, threads):
        if self.is_simulated:
            cubin = Cubin(self.capability, "probe", threads, 32, 0, (8,) * pointers)
            self.driver.images[source] = ModuleImage(cubin, True, source, 0, 0)
        self.driver.set_context(self.context)
        return self.driver.load_module(source)

    def run(self, body, *arrays, threads=32, programs=1, shared=SHARED_BYTES, overlapping=False):
        """The arrays as the kernel leaves them."""
        driver, arrays = self.driver, [np.array(each, order="C") for each in arrays]
        loaded = self.load(module(body, len(arrays), self.capability).encode(), len(arrays), threads)
        stream, addresses = driver.create_stream(), [driver.allocate(each.nbytes) for each in arrays]
        for address, array in zip(addresses, arrays, strict=True):
            driver.copy_to_device(address, array.ctypes.data, array.nbytes, stream)
        function = driver.get_function(loaded, "probe")
        driver.launch(function, (programs, 1, 1), threads, shared, stream, addresses, overlapping)
        for address, array in zip(addresses, arrays, strict=True):
            driver.copy_to_host(array.ctypes.data, address, array.nbytes, stream)
        driver.synchronize_stream(stream)
        for address in addresses:
            driver.free(address)
        driver.destroy_stream(stream)
        driver.unload_module(loaded)
        return arrays

    def each(self, instructions, result, *inputs):
        """A thread for each element. $0 is the result, of a NumPy type, and $1 and on the inputs."""
        count = len(inputs[0])
        arrays = [np.zeros(-count % 32 + count, result), *(np.resize(x, -count % 32 + count) for x in inputs)]
        before, after = "mad.lo.u32 %r0, %block, 32, %t;\n", ""
        for index, array in enumerate(arrays):
            size = array.itemsize
            register = f"%{ {1: 'h', 2: 'h', 4: 'r', 8: 'd'}[size] }{index + 1}"
            before += f"mad.wide.u32 %a{index}, %r0, {size}, %a{index};\n"
            if index:
                before += f"ld.global.b{8 * size} {register}, [%a{index}];\n"
            else:
                after = f"st.global.b{8 * size} [%a0], {register};"
            if array.dtype == bool:
                before += f"setp.ne.u16 %p{index}, {register}, 0;\n" * bool(index)
                after = f"selp.u16 {register}, 1, 0, %p0;\n" * (not index) + after
                register = f"%p{index}"
            instructions = instructions.replace(f"${index}", register)
        return self.run(f"{before}{instructions};\n{after}", *arrays, programs=len(arrays[0]) // 32)[0][
            :count
        ]
