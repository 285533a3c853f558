from hpk.agent.main import main

main()
