"""PaddleNLP, PaddleFormers and PaddleFleet: converting their models, their Trainer, and stock scripts."""
