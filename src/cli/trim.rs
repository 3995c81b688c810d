//! Giving pages back to the system. The program's allocator calls these, so nothing here allocates.

/// Returns the heap's free pages, which glibc would otherwise keep.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` takes no pointers, and this thread is not inside the allocator.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Unmaps the pages of the program's code and constants. Those still in use come back from the
/// page cache, but most were touched once, while planning, and count as resident all the same.
pub fn trim_code() {
    #[cfg(target_os = "linux")]
    {
        unsafe extern "C" fn first_object(
            object: *mut libc::dl_phdr_info,
            _: usize,
            _: *mut libc::c_void,
        ) -> libc::c_int {
            // SAFETY: the loader passes a valid description, with that many headers.
            let (base, headers) = unsafe {
                let object = &*object;
                let count = object.dlpi_phnum.into();
                (object.dlpi_addr as usize, std::slice::from_raw_parts(object.dlpi_phdr, count))
            };
            let page = rustix::param::page_size();
            for header in headers {
                let start = base + header.p_vaddr as usize;
                let pages =
                    start.next_multiple_of(page)..(start + header.p_filesz as usize) / page * page;
                if header.p_type == libc::PT_LOAD && header.p_flags & libc::PF_W == 0 {
                    // SAFETY: these whole pages are a mapping of the file that is never written, so
                    // they read the same when they are mapped again.
                    unsafe { libc::madvise(pages.start as _, pages.len(), libc::MADV_DONTNEED) };
                }
            }
            1
        }
        // SAFETY: the callback keeps no pointer, and stops after the program itself.
        unsafe { libc::dl_iterate_phdr(Some(first_object), std::ptr::null_mut()) };
    }
}
