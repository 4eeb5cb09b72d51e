from collections import namedtuple

NCCLTrainerInitInfo = namedtuple("NCCLTrainerInitInfo", "master_address master_port world_size rank")
