// Package console is the web console's pages. They load nothing from elsewhere.
package console

import (
	"embed"
	"io/fs"
	"net/http"
)

//go:embed pages
var files embed.FS

// Pages serves the pages, which hold no data of their own.
func Pages() http.Handler {
	pages, _ := fs.Sub(files, "pages") // the directory is embedded
	return http.FileServerFS(pages)
}
