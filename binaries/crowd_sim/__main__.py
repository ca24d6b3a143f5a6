from marl.binaries.crowd_sim.server import main

main()
