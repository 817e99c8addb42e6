fn main() {
    // Closing a Lua VM unloads its libraries, under any thread-local destructor still to run.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
