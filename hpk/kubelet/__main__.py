from hpk.kubelet.main import main

main()
