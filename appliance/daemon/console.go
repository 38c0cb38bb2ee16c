//go:build linux

package daemon

import (
	"net/http"

	"github.com/berth/berth/appliance/internal/console"
)

// console serves what a gateway has no route for.
func (d *daemon) console() http.Handler { return console.Pages() }
