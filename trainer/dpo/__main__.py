from elasticd.trainer.dpo.main import main

main()
