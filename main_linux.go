package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/cli"
	"github.com/berth/berth/components/podnet"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/volume/device"
)

// roles returns unless this process was started to be something other than the command line.
func roles() {
	postgres.RunHelper(os.Args)
	podnet.RunPlugin(os.Args)
	device.RunHelper(os.Args)
	cli.RunLocalNode(os.Args)
	bootRole()
}

func platformCommands() []*cobra.Command { return bootCommands() }
