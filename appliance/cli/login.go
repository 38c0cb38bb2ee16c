package cli

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/api/client"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/internal/bounded"
)

const loginVersion = 1

// savedLogin is the file that `berth login` leaves.
type savedLogin struct {
	Version int          `json:"version"`
	Token   tenant.Token `json:"token"`
}

func loginPath() (string, error) {
	dir, err := os.UserConfigDir()
	return filepath.Join(dir, "berth", "login.json"), err
}

var errNewerLogin = errors.New("was written by a newer Berth: run that one, or remove the file")

// readLogin returns a token without a URL if there is none.
func readLogin() (tenant.Token, error) {
	path, homeless := loginPath()
	text, err := bounded.File(path)
	var saved savedLogin
	switch {
	case homeless != nil || errors.Is(err, fs.ErrNotExist):
		return tenant.Token{}, nil //nolint:nilerr // no one can have logged in
	case err != nil:
		return tenant.Token{}, err
	case json.Unmarshal(text, &saved) == nil && saved.Version == loginVersion && saved.Token.URL != "":
		return saved.Token, nil
	case saved.Version > loginVersion:
		return tenant.Token{}, fmt.Errorf("%s %w", path, errNewerLogin)
	}
	return tenant.Token{}, fmt.Errorf("%s is damaged: run `berth login` again, or remove it", path)
}

func writeLogin(token tenant.Token) error {
	path, err := loginPath()
	if err != nil {
		return err
	}
	text, _ := json.Marshal(savedLogin{loginVersion, token}) // nothing in it can fail
	return errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), writePrivate(path, append(text, '\n')))
}

// parseOrigin takes what people copy from an address bar.
func parseOrigin(text string) (string, error) {
	if text = strings.TrimSpace(text); !strings.Contains(text, "://") {
		text = "https://" + text
	}
	parsed, err := url.Parse(text)
	if err != nil || parsed.Scheme != "https" || parsed.Hostname() == "" || parsed.User != nil {
		return "", errors.New("give the gateway's address with --gateway, like https://berth.example.com")
	}
	return "https://" + strings.ToLower(parsed.Host), nil
}

func loginCommand() *cobra.Command {
	cmd := command("login HANDLE --gateway URL", "Sign in at a gateway, for which the cluster and token commands then act")
	gateway := cmd.Flags().String("gateway", "", "the gateway's `URL`")
	caFile := cmd.Flags().String("ca-file", "", "a `file` with the CA of the gateway's certificate, if that is not a public CA")
	return withBody(cmd, func(args []string) (err error) {
		var way tenant.Token
		if _, err := readLogin(); errors.Is(err, errNewerLogin) {
			return err
		}
		if way.URL, err = parseOrigin(*gateway); err != nil {
			return err
		}
		if *caFile != "" {
			text, err := readText(cmd, *caFile, 1<<20)
			if way.CA = string(text); err != nil {
				return fmt.Errorf("--ca-file: %w", err)
			}
		}
		if way.Secret, err = login(cmd, way, args[0]); errors.As(err, new(*tls.CertificateVerificationError)) {
			return fmt.Errorf("%w; if its operator gave you a CA certificate, pass it with --ca-file", err)
		} else if err != nil {
			return err
		}
		if err := writeLogin(way); err != nil {
			return fmt.Errorf("save the login: %w", err)
		}
		return say(cmd, "%s is signed in at %s", args[0], way.URL)
	})
}

// login returns a secret once the user has confirmed a code in a browser, which may be on another machine.
func login(cmd *cobra.Command, way tenant.Token, handle string) (secret string, err error) {
	g, err := newGateway(cmd, way)
	if err != nil {
		return "", fmt.Errorf("--ca-file: %w", err)
	}
	begun, err := ask[tenant.Login](g, http.MethodPost, "/login", tenant.Account{Handle: handle})
	if err != nil {
		return "", err
	}
	err = g.poll(&waitFlags{timeout: duration(10 * time.Minute)}, func(ctx context.Context) (string, bool, error) {
		result, err := tenant.Call[tenant.LoginResult](ctx, g.Client, http.MethodPost, "/login/result", begun)
		if err == nil && result.Token != "" {
			token, err := tenant.ParseToken(result.Token)
			secret = token.Secret
			return "", true, err
		}
		return fmt.Sprintf("open %s and type the code %s", begun.URL, begun.Code), false, err
	})
	return secret, err
}

func logoutCommand() *cobra.Command {
	cmd := command("logout", "End this command line's sign-in; kubeconfigs stay valid")
	return withBody(cmd, func([]string) error {
		token, err := readLogin()
		if err != nil {
			return err
		} else if token.URL == "" {
			return say(cmd, "no one is signed in")
		}
		g, err := newGateway(cmd, token)
		if err == nil {
			_, err = ask[struct{}](g, http.MethodDelete, "/login", nil)
		}
		if err != nil && atproto.Status(err) != http.StatusUnauthorized {
			cmd.PrintErrf("the gateway was not told (%v): sign out in its console to end the session there\n", err)
		}
		path, _ := loginPath() // it was just read
		if err := os.Remove(path); err != nil {
			return err
		}
		return say(cmd, "signed out of %s", token.URL)
	})
}

func (a *app) consoleCommand() *cobra.Command {
	cmd := command("console", "Print a link that signs one browser in to the operator's console")
	local := cmd.Flags().Bool("local", false, "link to the control API's port, even if there is a gateway")
	return a.withDaemon(cmd, func(daemon *client.Client, _ []string) error {
		link, err := daemon.ConsoleLink(cmd.Context(), *local)
		if err != nil {
			return err
		}
		cmd.PrintErrf("this link works once, until %s\n", moment(link.ExpiresAt))
		return say(cmd, "%s", link.URL)
	})
}
