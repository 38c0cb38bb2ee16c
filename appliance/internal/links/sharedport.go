//go:build linux

package links

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/components/ingress"
)

func publicOf(s config.SharedPort) ingress.Public {
	return ingress.Public{URL: s.URL, Listen: s.Listen, CertFile: s.CertFile, KeyFile: s.KeyFile, ACMEDirectory: s.ACMEDirectory}
}

// CheckSharedPort refuses the settings of the shared port that package config cannot validate.
func CheckSharedPort(s config.SharedPort) error {
	if s.URL == "" {
		return nil
	}
	if err := publicOf(s).CheckDomain(); err != nil {
		return fmt.Errorf("sharedPort: %w", err)
	}
	return nil
}

// TrySharedPort checks a new setting. Unlike a start, which goes on without them, it also refuses bad certificate files.
func (l *Links) TrySharedPort(next config.SharedPort) error {
	running := l.Config().SharedPort
	if err := CheckSharedPort(next); err != nil || next.URL == "" || next == running {
		return err
	}
	err := publicOf(next).CheckFiles()
	if err == nil && (!next.Dispatcher || next.Listen != "") {
		err = l.Fronts.TryListen(publicOf(next))
	}
	if err != nil {
		return fmt.Errorf("sharedPort: %w", err)
	}
	return nil
}

func (l *Links) openSharedPort(ctx context.Context) (err error) {
	switch s := l.Config().SharedPort; {
	case s.URL == "":
		return nil
	case s.Dispatcher:
		node, errLink := l.Node(ctx)
		if errLink != nil {
			return errLink
		}
		l.Shared, err = l.Fronts.CarryDomain(publicOf(s), node, *node.Ticket().Relay)
	default:
		l.Shared, err = l.Fronts.OpenDomain(publicOf(s))
	}
	if err != nil {
		return fmt.Errorf("sharedPort: %w", err)
	}
	if address := redirectAddress(l.Config().SharedPort); address != "" {
		l.errRedirect = l.Shared.Redirect(address)
	}
	return nil
}

// redirectAddress returns where plain HTTP is redirected to the shared port, or "".
func redirectAddress(s config.SharedPort) string {
	host, port, _ := net.SplitHostPort(s.Listen)
	origin, _ := url.Parse(s.URL) // the configuration was checked
	switch {
	case s.HTTPListen == "none":
	case s.HTTPListen != "":
		return s.HTTPListen
	case s.URL != "" && cmp.Or(port, origin.Port(), "443") == "443" && (!s.Dispatcher || s.Listen != ""):
		return net.JoinHostPort(host, "80")
	}
	return ""
}

// SharedSite returns the site of the shared port's own name.
func (l *Links) SharedSite(ctx context.Context) (*ingress.Site, error) {
	if l.Shared == nil {
		return nil, errors.New("this Berth has no shared port: set sharedPort in its configuration and restart it, or give the endpoint a url")
	}
	site, err := l.Shared.Open(ctx)
	if err != nil {
		return nil, fmt.Errorf("sharedPort: %w", err)
	}
	return site, nil
}

// Checks has the shared port's check, if there is a shared port.
func (l *Links) Checks(context.Context) []api.Check {
	if l.Shared == nil {
		return nil
	}
	detail := l.Shared.Origin("")
	if l.Config().SharedPort.Dispatcher {
		detail += ", carried by the dispatcher"
	}
	if l.errRedirect != nil {
		detail += fmt.Sprintf(", but plain HTTP is not redirected (%v): stop the program that has the port, or set sharedPort.httpListen", l.errRedirect)
	}
	return []api.Check{api.NewCheck("shared port", detail, l.Shared.Err())}
}
