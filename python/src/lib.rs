//! `tidegate._native`, the compiled part of the Python package. The classes that users see are in `tidegate/`, and wrap these.
//!
//! The engine's threads take the GIL to call a function, to log and to wake a subscriber. So nothing here may wait for the engine,
//! or for one of its locks, while it holds the GIL: all such work goes through [`calls`].

mod calls;
mod engine;
mod errors;
mod functions;
mod given;
mod logging;
mod objects;
mod process;
mod reader;
mod rows;
mod stream;
mod subscription;
mod testing;

use pyo3::prelude::*;

/// Workers free each other's buffers, which the system's allocator does slowly. The interpreter keeps its own.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    logging::install(module.py())?;
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(engine::restore, module)?)?;
    module.add_class::<engine::Engine>()?;
    module.add_class::<engine::Table>()?;
    module.add_class::<rows::Rows>()?;
    module.add_class::<subscription::Changes>()?;
    module.add_class::<subscription::Subscription>()?;
    module.add_class::<testing::TestJob>()
}
