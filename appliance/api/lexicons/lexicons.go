// Package lexicons holds the schemas of a gateway's XRPC methods, each in a file that has its NSID for a name.
package lexicons

import (
	"embed"
	"io/fs"
)

//go:embed *.json
var files embed.FS

// Files returns them.
func Files() fs.FS { return files }
