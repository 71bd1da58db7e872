//! A program can capture the device's messages. A process has one logger, so this test has its own.

use std::sync::Mutex;

use anyverbs::{Fabric, QpOptions, QpType, Request};

struct Captured(Mutex<Vec<String>>);

impl log::Log for Captured {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target() == "anyverbs"
    }

    fn log(&self, record: &log::Record<'_>) {
        self.0.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}

#[test]
fn an_explanation_reaches_the_logger_before_its_completion_is_returned()
-> Result<(), Box<dyn std::error::Error>> {
    static LOGGER: Captured = Captured(Mutex::new(Vec::new()));
    log::set_logger(&LOGGER).unwrap();
    log::set_max_level(log::LevelFilter::Warn);

    let device =
        Fabric::private()?.options().explain().fault("complete=1:FATAL_ERR").seed(1).open()?;
    let (pd, cq) = (device.create_pd()?, device.create_cq(4)?);
    let qp = pd.create_qp(QpType::Rc, &cq, &cq, &QpOptions::default())?;
    qp.connect(&qp.endpoint())?;
    qp.post(7, Request::send(pd.buffer(1)?))?;
    assert!(cq.wait()?.ok().is_err());

    let messages = LOGGER.0.lock().unwrap();
    assert!(
        messages.iter().any(|it| it.contains("--fault has chosen this request")),
        "{messages:?}"
    );
    Ok(())
}
