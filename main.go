// Berth hosts many Kubernetes control planes on one machine. This one program is the image's init, the daemon
// and the command line.
package main

import (
	"os"

	"github.com/berth/berth/appliance/cli"
	"github.com/berth/berth/image"
)

// version is set by the linker.
var version = "unknown"

func main() {
	roles()
	os.Exit(cli.Run(version, append(platformCommands(), image.Command())...))
}
