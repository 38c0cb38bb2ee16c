//go:build linux

package main

import (
	"context"
	"errors"
	"net"
	"net/http"
	"time"

	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/group"
	"k8s.io/apiserver/pkg/authentication/request/headerrequest"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/klog/v2"

	"github.com/berth/berth/components/kube/hosting"
)

// fromFront marks the context of a request that came through the front's socket.
type fromFront struct{}

// trustFront believes the identity headers of the requests that come through the front's socket, and nothing else about them.
// So a token means nothing there, and a request without those headers is nobody's.
func trustFront(authentication *server.AuthenticationInfo) {
	names, usual := authentication.RequestHeaderConfig, authentication.Authenticator
	byHeaders := group.NewAuthenticatedGroupAdder(
		headerrequest.NewDynamic(names.UsernameHeaders, names.UIDHeaders, names.GroupHeaders, names.ExtraHeaderPrefixes))
	authentication.Authenticator = authenticator.RequestFunc(func(r *http.Request) (*authenticator.Response, bool, error) {
		if r.Context().Value(fromFront{}) == nil {
			return usual.AuthenticateRequest(r)
		}
		if r.Header.Get("Authorization") != "" {
			return nil, false, errors.New("a request with a token came through the front's socket")
		}
		return byHeaders.AuthenticateRequest(r)
	})
}

// serveFront serves the apiserver's handlers to the daemon without TLS, for the life of the process.
func serveFront(port int, handler http.Handler) error {
	listener, err := hosting.ListenFront(port)
	if err != nil {
		return err
	}
	front := &http.Server{
		Handler: handler, ReadHeaderTimeout: time.Minute,
		BaseContext: func(net.Listener) context.Context { return context.WithValue(context.Background(), fromFront{}, true) },
	}
	go func() { klog.ErrorS(front.Serve(listener), "The front's socket is not served any more") }()
	return nil
}
