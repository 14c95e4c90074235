"""A user's config file: running it, and setting the process up for it. Internal."""

from autofit.config._config import Config, check_batch_size, copied
from autofit.config._environment import set_up_for
from autofit.config._script import arguments_to_keep, check_arguments_taken, command_line, is_within_command
