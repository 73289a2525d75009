from tests import home

home.use_temporary_folders()
