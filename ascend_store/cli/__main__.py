from ascend_store.cli.main import main

main()
