from tests.support import home

home.use_temporary_folders()
