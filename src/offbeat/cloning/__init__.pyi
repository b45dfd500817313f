from .epoch import train_epoch as train_epoch
