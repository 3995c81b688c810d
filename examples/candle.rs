//! Trains a text classifier with candle. It keeps a checkpoint, and goes on from it if run again.
//!
//! `cargo run --release --features candle --example candle -- DATA RUN [STEPS]`
//!
//! `DATA` holds `train.csv` and `test.csv` with the columns `text` and `category`, as BANKING77
//! does. `RUN` is a folder to write to. After `STEPS` steps it stops without saving, like a crash.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use sql_loader::candle_core::{DType, Device, Tensor, Var, safetensors};
use sql_loader::{Loader, State};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
type Tensors = HashMap<String, Tensor>;

const SPEC: &str = "
    SELECT categorify(string_to_array(trim(regexp_replace(lower(text), '[^a-z0-9]+', ' ', 'g')), ' '),
                      min_count => 2) AS words,
           label_encode(category) AS label
    FROM read_csv($file)
    ORDER BY random()";
const EPOCHS: u64 = 4;
const LEARNING_RATE: f64 = 4.0;
const STEPS_PER_CHECKPOINT: u64 = 100;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (data, run, steps) = match &arguments[..] {
        [data, run] => (Path::new(data), Path::new(run), u64::MAX),
        [data, run, steps] => (Path::new(data), Path::new(run), steps.parse()?),
        _ => return Err("usage: candle DATA RUN [STEPS]".into()),
    };
    std::fs::create_dir_all(run)?;
    let device = Device::cuda_if_available(0)?;
    let loader_of = |file| Loader::builder().spec(SPEC).param("file", data.join(file));

    let fitted = run.join("fitted");
    let train =
        loader_of("train.csv").batch(64).epochs(EPOCHS).save_fitted(fitted.clone()).build()?;
    let sizes = train.vocabulary_sizes()?;
    let model = Model::new(sizes["words"] as usize, sizes["label"] as usize, &device)?;
    // The test set is encoded with the vocabularies of the training set.
    let test = loader_of("test.csv").fitted(fitted).build()?;

    let checkpoint = Checkpoint(run.join("checkpoint.safetensors"));
    if let Some(state) = checkpoint.load(&model)? {
        train.resume(&state)?;
        println!("resuming at epoch {}, step {}", state.epoch(), state.step());
    }
    let mut taken = 0;
    for epoch in train.epochs() {
        for batch in train.epoch(epoch)? {
            if taken == steps {
                return Ok(());
            }
            model.learn(&batch?.to_candle(&device)?)?;
            taken += 1;
            // The step is 0 again after an epoch's last batch, so that one is saved too.
            let state = train.state();
            if state.step() % STEPS_PER_CHECKPOINT == 0 {
                checkpoint.save(&model, &state)?;
            }
        }
        println!("epoch {epoch}: test accuracy {:.1}%", 100.0 * model.accuracy(&test)?);
    }
    Ok(())
}

/// A bag of words: each word has a score for each class.
struct Model {
    table: Var,
}

impl Model {
    fn new(words: usize, classes: usize, device: &Device) -> Result<Self> {
        Ok(Self { table: Var::zeros((words, classes), DType::F32, device)? })
    }

    /// `[B, classes]`, from `words` and its mask, which are `[B, L]`.
    fn scores(&self, batch: &Tensors) -> Result<Tensor> {
        let (rows, length) = batch["words"].dims2()?;
        let of_words = self.table.embedding(&batch["words"].flatten_all()?)?;
        let mask = batch["words__mask"].to_dtype(DType::F32)?.unsqueeze(1)?;
        Ok(mask.matmul(&of_words.reshape((rows, length, ()))?)?.squeeze(1)?)
    }

    /// One step of gradient descent on the cross entropy.
    fn learn(&self, batch: &Tensors) -> Result<()> {
        let scores = self.scores(batch)?;
        let of_label = scores.gather(&batch["label"].unsqueeze(1)?, 1)?.squeeze(1)?;
        let gradients = (scores.log_sum_exp(1)? - of_label)?.mean_all()?.backward()?;
        let gradient = gradients.get(&self.table).ok_or("the table has no gradient")?;
        Ok(self.table.set(&self.table.sub(&(gradient * LEARNING_RATE)?)?)?)
    }

    fn accuracy(&self, loader: &Loader) -> Result<f64> {
        let (mut right, mut rows) = (0, 0);
        for batch in loader.epoch(0)? {
            let batch = batch?.to_candle(self.table.device())?;
            let guesses = self.scores(&batch)?.argmax(1)?.to_dtype(DType::I64)?;
            let is_right = guesses.eq(&batch["label"])?.to_dtype(DType::U32)?;
            right += is_right.sum_all()?.to_scalar::<u32>()?;
            rows += is_right.elem_count();
        }
        Ok(f64::from(right) / rows as f64)
    }
}

/// The weights and the loader's state in one file, so that a crash cannot leave them out of step.
struct Checkpoint(PathBuf);

impl Checkpoint {
    fn save(&self, model: &Model, state: &State) -> Result<()> {
        let state = Tensor::new(state.to_json().as_bytes(), &Device::Cpu)?;
        let tensors =
            HashMap::from([("table", model.table.as_detached_tensor()), ("state", state)]);
        let unfinished = self.0.with_extension("part");
        safetensors::save(&tensors, &unfinished)?;
        Ok(std::fs::rename(unfinished, &self.0)?)
    }

    fn load(&self, model: &Model) -> Result<Option<State>> {
        if !self.0.try_exists()? {
            return Ok(None);
        }
        let tensors = safetensors::load(&self.0, model.table.device())?;
        model.table.set(&tensors["table"])?;
        Ok(Some(State::from_json(&String::from_utf8(tensors["state"].to_vec1()?)?)?))
    }
}
