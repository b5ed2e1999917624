//! What the machine says of itself.

/// The processor's model name, or else its architecture.
pub fn processor_name() -> String {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::__cpuid;
        if !cfg!(miri) && __cpuid(0x8000_0000).eax >= 0x8000_0004 {
            let words = (0x8000_0002..=0x8000_0004).map(__cpuid).flat_map(|r| [r.eax, r.ebx, r.ecx, r.edx]);
            let bytes: Vec<u8> = words.flat_map(u32::to_le_bytes).take_while(|&byte| byte != 0).collect();
            return String::from_utf8_lossy(&bytes).trim().to_owned();
        }
    }
    std::env::consts::ARCH.to_owned()
}

/// The bytes of main memory, where the system tells.
pub fn memory() -> Option<u64> {
    #[cfg(any(target_os = "linux", target_os = "macos"))]
    {
        // SAFETY: `sysconf` only reads settings.
        let (pages, size) = unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
        u64::try_from(pages).ok()?.checked_mul(u64::try_from(size).ok()?)
    }
    #[cfg(not(any(target_os = "linux", target_os = "macos")))]
    None
}

/// The size of a core's second-level cache, or a usual one where the processor does not tell.
pub(crate) fn second_cache_bytes() -> usize {
    static BYTES: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        if !cfg!(miri) && std::arch::x86_64::__cpuid(0x8000_0000).eax >= 0x8000_0006 {
            let kibibytes = std::arch::x86_64::__cpuid(0x8000_0006).ecx as usize >> 16;
            return kibibytes.clamp(256, 1024) << 10;
        }
        512 << 10
    });
    *BYTES
}
