//go:build linux

package update

import (
	"bytes"
	"crypto/x509"
	"errors"
	"io"
	"os"
	"slices"

	"github.com/foxboron/go-uefi/authenticode"
	"github.com/foxboron/go-uefi/efi/signature"

	"github.com/berth/berth/init/internal/esp"
)

// checkSigner refuses a kernel image that Secure Boot would, since firmware may then stop at its menu. The firmware
// starts what is signed like the running image, or by a certificate in its database.
func (u *Updater) checkSigner(dir esp.Dir, kernel io.ReaderAt) error {
	own, _, err := dir.Entries(u.hash())
	if err != nil || !u.SecureBoot {
		return err
	}
	running, err := os.Open(own.Path)
	if err != nil {
		return err
	}
	defer running.Close()
	_, trusted := signers(running)
	// What the library cannot read of the database is left out.
	lists, _ := signature.ReadSignatureDatabase(bytes.NewReader(u.Signers))
	for _, list := range lists {
		for _, entry := range list.Signatures {
			if certificate, err := x509.ParseCertificate(entry.Data); err == nil {
				trusted = append(trusted, certificate)
			}
		}
	}
	image, named := signers(kernel)
	for _, certificate := range named {
		if !slices.ContainsFunc(trusted, certificate.Equal) {
			continue
		}
		if ok, _ := image.Verify(certificate); ok {
			return nil
		}
	}
	return errors.New("Secure Boot is on, and would not start its kernel image: build it with this machine's SECURE_BOOT_KEY")
}

// signers returns the certificates in a program's signatures, unchecked. One that cannot be read has none.
func signers(program io.ReaderAt) (image *authenticode.PECOFFBinary, certificates []*x509.Certificate) {
	image, err := authenticode.Parse(program)
	if err != nil {
		return nil, nil
	}
	signatures, _ := image.Signatures()
	for _, signed := range signatures {
		if parsed, err := authenticode.ParseAuthenticode(signed.Certificate); err == nil {
			certificates = append(certificates, parsed.Pkcs.Certs...)
		}
	}
	return image, certificates
}
